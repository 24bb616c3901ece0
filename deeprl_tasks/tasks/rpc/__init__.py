"""What the dm_env_rpc clients and the server share. gRPC loads with ``connection``, not before."""

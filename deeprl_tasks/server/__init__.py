"""Tasks offered over dm_env_rpc. Each world has a process, so a crash or a hang stays inside it.

    the server's process, a thread per client       a world's process
    listener -> session -----------> world ==pipe==> host ---> layout               the protocol
                   |                   |               |
                   +----> worlds ------+               +-----> served ---> videos   its extension

The server's process passes steps on as bytes, without parsing them, so that clients do not slow each other.
"""

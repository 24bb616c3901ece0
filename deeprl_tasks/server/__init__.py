"""Tasks offered over dm_env_rpc. Each world has a process, so a crash or a hang stays inside it.

    the server's process, a thread per client           a world's process
    listener -> session ----------------> world ==pipe==> host -> stepping -> layout    the protocol
                   |                        |               |
                   +--> catalogue -> worlds-+               +---> calls -> videos       its extension

Steps cross the server's process as bytes, unread. That keeps them cheap, and clients out of each
other's way.
"""

"""Workers as Ray actors.

    the caller                                 a node
    RayTransport -- Session, Capacity
      RayConnection ---- request ------->  Host: a ProcessWrapper with buffers of its own
                    <--- reply, with rows    | writes the running task and its stack
                                           a trace file
                                             | read only for a timeout or after a death
      Inspectors <---------------------->  Inspector: one for each node, started when first needed

Each module here imports Ray, so nothing imports this package until a pool asks for it.
"""

"""`fetchsafe fleet`: one commit on every node of a Ray cluster. It needs the extra `ray`.

A round has three steps. Each node says which bytes it has and lacks. Those that any node lacks are read once, in
parcels, from a node that has the file or else from the origin, and Ray's object store carries each parcel to the nodes
that want it, where it goes into a partial file. Then each node runs `get` without a network, which verifies and
publishes what has arrived. Further rounds replace bytes that proved wrong, or that were lost with their sender.
"""

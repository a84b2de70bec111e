"""The URL through which an agent plays an episode, in any of three APIs.

Each API is a `Dialect`: a translation of its requests to one `Call`, and of a `Turn` back.

An agent whose context is too long gets its API's own error, on which it may compact. At another
limit, its first call gets an empty reply that is marked as cut off, and later ones get an HTTP 400,
which agents do not retry.
"""

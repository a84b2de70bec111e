"""The URL through which an agent plays an episode, in any of three APIs.

Each API is a `Dialect`: a translation of its requests to one `Call`, and of a `Turn` back.
"""

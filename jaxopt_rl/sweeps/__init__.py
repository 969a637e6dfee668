"""What to compute, where, and in which chunks. Data flows one way:

jobs (the request) -> plans (engines, devices, shards) -> work (tiles) -> execution -> storage
"""

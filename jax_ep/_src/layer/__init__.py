"""A whole layer on global arrays, made of the calls that go inside `shard_map`."""

"""Lays selected documents out for trainers. `merge` writes each source's own files, and all formats share the rest:

survey     checks the merged files, and outlines their documents
shuffle    shuffles each source, and lists the fragments that `rows` makes of its documents
mixing     puts the sources into one order
sharding   decides where the shards begin and end in that
shard_set  reads any of its documents, as `batches`
shards     has the workers write the shards that are missing
"""

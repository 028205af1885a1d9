"""Lays selected documents out for trainers. `merge` writes each source's own files, and all formats share the rest:

survey    checks the merged files, and lists their blocks of neighbouring documents
shuffle   shuffles each source's blocks, and mixes the sources
sharding  decides where the shards begin and end
stream    reads one shard's documents as `batches`, in the pieces that `rows` makes of them
"""

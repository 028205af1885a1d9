"""Writes and reads the trainers' formats. Each has one module: byte layout, writer, reader and limits.

`exports` defines what such a module provides. All exports share the way from the merged files to their writer:

    survey      checks the merged files, and lists their `blocks` of neighbouring documents
    interleave  shuffles each source's blocks, and mixes the sources into one stream
    sharding    decides where that stream's shards begin and end
    stream      reads one shard's documents as `batches`, in the pieces that `rows` makes of them
"""

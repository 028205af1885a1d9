"""Choosing a source's documents, and getting the chunks that hold them from the workers.

To see how a sample is chosen, read in this order:

    recording   what steps call: has a source choose, and stores that with its counts (`accounting`) and `origins`
    choosing    the whole of it for one source: filters, then validation, then the cap
    take        keeps the documents of lowest position, until the cap is met
    order       gives every document its position, from the seed
    walk        goes through the chunks by position
    fetch       asks the workers for those chunks; `catalog` and `file_memo` know where they are
    worker      reads, tokenizes and filters them, in another process
"""

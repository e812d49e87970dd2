"""Reads users' data files as examples. Nothing here imports torch.

Start at the module for the kind of example that is wanted:

    inputs.py       texts, with or without labels
    pairs.py        a query and a document
    chats.py        conversations
    search/         queries, documents and the qrels that join them
    tagging/        tokens and their tags
    media/          images and sound clips
    predictions/    gold answers beside a model's, for `halfproof score`

They are built on source.py, which decodes a file, and table.py, which reads CSV, TSV and JSON.
When a file could mean two things, a reader stops and names the option that settles it.
"""

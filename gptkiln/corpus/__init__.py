"""From your files to token shards: sources, records, conversations, splits and tokenizers."""

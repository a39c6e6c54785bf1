"""From a source to token shards, with every row accounted for."""

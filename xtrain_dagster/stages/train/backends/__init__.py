"""Programs that live in environments of their own: the other trainers, and the servers."""

"""Everything in Redis: streams, admission, leases and the registry. Also reads datasets."""

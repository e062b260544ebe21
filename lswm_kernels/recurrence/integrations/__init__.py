"""How torch's tools treat the operator. `sharding` is slow to import, so it waits for a DTensor."""

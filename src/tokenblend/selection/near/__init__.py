"""The arithmetic of `dedup: near`: texts to shingles, shingles to signatures, and an index of those."""

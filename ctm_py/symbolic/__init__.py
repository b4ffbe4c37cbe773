"""Runs a host function on symbols in place of sizes and addresses, to learn which other sizes it would treat alike."""

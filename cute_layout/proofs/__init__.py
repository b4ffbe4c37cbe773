"""Static proofs about layouts. Each returns a Verdict, with a counterexample if it fails."""

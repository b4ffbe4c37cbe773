"""What finds races: vector clocks, the record of accesses, and the rules that compare them."""

"""Attention of e4m3 operands. It shares the problem, the softmax and sm_100a's kernel with the 16-bit one."""

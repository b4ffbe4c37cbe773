"""The decoder's own two kernels: one looks up embeddings, and one picks the next token."""

import math

import ctm_py as ctm
import cute_py as cute

_PICKING_THREADS = 512
_PIECE = 16 * _PICKING_THREADS  # logits that a CTA loads at once


@ctm.kernel(block=128)
def embed(table: cute.Tensor, text: cute.Tensor, positions: cute.Tensor, out: cute.TensorMut):
    """out[b, t] = table[text[b, positions[b, t]]], with a block for each."""
    ctm.require_tensor(text, shape=(positions.shape[0], None))
    ctm.require_tensor(out, shape=(*positions.shape, table.shape[1]))
    ctm.launch_with(grid=positions.size)
    place = cute.idx2crd(ctm.block.index(), positions.shape)
    cute.follow_previous_kernel()

    position = positions[place]
    assert 0 <= position < text.shape[1], "a position lies outside the text"
    token = text[place[0], position]
    assert 0 <= token < table.shape[0], "a token lies outside the vocabulary"
    for vector in range(ctm.thread.index(), cute.ceil_div(table.shape[1], 8), ctm.block.size()):
        cute.copy(table[token, :].local_tile(8, vector), out[(*place, None)].local_tile(8, vector))


def scramble(bits):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * ctm.Uint32(factor)
    return bits ^ (bits >> 16)


def gumbel_noise(key, token):
    uniform = (ctm.Float32(scramble(key ^ scramble(ctm.Uint32(token))) >> 9) + 0.5) * 2.0**-23
    return -ctm.math.fast.log(-ctm.math.log(uniform))


def better(a, b):
    """Of two (score, token) pairs. A tie goes to the lower token."""
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return ctm.where(wins, a[0], b[0]), ctm.where(wins, a[1], b[1])


def picking_ctas(vocabulary):
    """For `pick_token`: a power of two, so that a CTA of a large vocabulary has few pieces to wait for."""
    return min(1 << (cute.ceil_div(vocabulary, _PIECE) - 1).bit_length(), 8)


@ctm.kernel(block=_PICKING_THREADS)
def pick_token(
    logits: cute.Tensor,
    text: cute.TensorMut,
    lengths: cute.TensorMut,
    positions: cute.TensorMut,
    temperature: ctm.Float32 | None,
    seed: ctm.Uint32,
    ctas: ctm.Const[int] = 1,
):
    """Appends the likeliest token to each text, or draws one: the largest logit after adding Gumbel noise.

    A cluster of `ctas` shares each text's logits, on a target that has clusters.
    """
    batches, vocabulary = logits.shape
    ctm.require_tensor(text, shape=(batches, None))
    ctm.require_tensor(lengths, shape=(batches,))
    ctm.require_tensor(positions, shape=(batches, 1))
    ctas = ctas if ctm.target().supports("clusters") else 1
    ctm.launch_with(grid=batches * ctas, cluster=ctas if ctas > 1 else None)
    (batch, rank), threads = divmod(ctm.block.index(), ctas), cute.TiledCopy(_PICKING_THREADS, 4)
    cute.follow_previous_kernel()

    length, best = lengths[batch], (ctm.Float32(-math.inf), ctm.Int32(0))
    key = scramble(scramble(scramble(seed) + ctm.Uint32(batch)) + ctm.Uint32(length))
    for piece in range(rank, cute.ceil_div(vocabulary, _PIECE), ctas):
        mine = threads.partition(logits[batch, :].local_tile(_PIECE, piece))
        scores, tokens = mine.load(mine.in_bounds(), -math.inf), mine.coordinates().load()[1]
        if temperature is not None:
            scores += cute.apply(gumbel_noise, key, tokens) * temperature
        for candidate in zip(scores, tokens.to(ctm.Int32), strict=True):
            best = better(candidate, best)
    _, token = (cute.cluster_reduce if ctas > 1 else cute.block_reduce)(best, better)
    if rank == 0 and ctm.thread.index() == 0:
        assert length < text.shape[1], "the text is full"
        text[batch, length], positions[batch, 0], lengths[batch] = token, length, length + 1

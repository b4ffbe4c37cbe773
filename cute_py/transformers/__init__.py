"""Importing this module registers `attn_implementation="cute_py"` with `transformers`."""

__cute_internal__ = False  # its score functions are traced as a user's are

import transformers  # not its classes: the cache takes foreign code in a module of ours for a patch

from .attention import IGNORED_KEYWORDS, attention_forward
from .masks import make_mask

transformers.AttentionInterface.register("cute_py", attention_forward)
transformers.AttentionMaskInterface.register("cute_py", make_mask)

__all__ = ["IGNORED_KEYWORDS", "attention_forward"]

"""Every guess that rests on a name: of a batch's field, an output, a class or an attribute.

Names match as whole words, and only settle what the step leaves open.
"""

import re
from collections.abc import Hashable, Iterable

from torch import nn

LOGITS = "logits logit out output pred preds prediction predictions scores pred_score probs".split()
PADDING_MASK = "attention_mask"
GRAPH_EDGES = "edge_index"
SPAN_LOGITS = ("start_logits", "end_logits")
SPAN_LABELS = ("start_positions", "end_positions")

# Attributes of the user's data set, model or configuration.
CLASS_ATTRIBUTES = ("classes", "class_names", "id2label")
FEATURE_ATTRIBUTES = ("feature_names",)
LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")
LABEL_TRANSFORM_ATTRIBUTE = "target_transform"
TOKENIZER_ATTRIBUTE = "tokenizer"

_LABEL = re.compile(r"(.*_)?(labels?|targets?|y|class(es)?|category|gt)(_ids?|_idx|_index)?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*_)?(ids?|idxs?|index|indices|uid|lengths?|lens?|weights?)", re.IGNORECASE)
_MASK = re.compile(r"(.*[_.])?masks?", re.IGNORECASE)
_TABLE = re.compile(r"(.*[_.])?(continuous|cont|numeric(al)?|num|tabular)", re.IGNORECASE)
_CATEGORIES = re.compile(r"(.*[_.])?(categorical|categories|categ|cats?)", re.IGNORECASE)
_ABOUT_TOKENS = re.compile(r"(.*[_.])?(token_type|segment|position)(_ids)?", re.IGNORECASE)
_DECODER = re.compile(r"(.*\.)?(decoder|dec|tgt|trg)(_.*)?", re.IGNORECASE)
_EMBEDDING = re.compile(r"(.*_)?embed(ding)?s?")
_BOXES = re.compile(r"(.*_)?b?box(es)?")
_REGION = re.compile(r"(object_|seg_|segmentation_)?masks?|b?box(es)?")


def is_label(name: Hashable) -> bool:
    return bool(_LABEL.fullmatch(str(name)))


def is_identifier(name: Hashable) -> bool:
    """Whether the field holds numbers about a sample that are no labels: its id, length or weight."""
    return bool(_IDENTIFIER.fullmatch(str(name)))


def is_mask(name: Hashable) -> bool:
    return bool(_MASK.fullmatch(str(name)))


def is_table(name: Hashable) -> bool:
    """Whether the input is named like the numeric columns of a table."""
    return bool(_TABLE.fullmatch(str(name)))


def is_categories(name: Hashable) -> bool:
    """Whether the input is named like the categorical columns of a table."""
    return bool(_CATEGORIES.fullmatch(str(name)))


def is_about_tokens(name: Hashable) -> bool:
    """Whether the input tells where a text's tokens stand, and is no text itself."""
    return bool(_ABOUT_TOKENS.fullmatch(str(name)))


def has_decoder(model: nn.Module, arguments: Iterable[Hashable]) -> bool:
    """Whether the model writes another text than it reads."""
    configs = (getattr(part, "config", None) for part in model.modules())
    return any(getattr(x, "is_encoder_decoder", False) for x in configs) or any(
        _DECODER.fullmatch(str(x)) for x in arguments
    )


def is_embedding(name: Hashable) -> bool:
    return bool(_EMBEDDING.fullmatch(str(name)))


def is_region(name: Hashable) -> bool:
    """Whether the field holds the masks or boxes of objects."""
    return bool(_REGION.fullmatch(str(name)))


def is_boxes(name: Hashable) -> bool:
    """Whether the output is named like a detector's boxes."""
    return bool(_BOXES.fullmatch(str(name)))


def is_norm_layer(module: object) -> bool:
    return "norm" in type(module).__name__.lower()


def is_normalize_transform(transform: object) -> bool:
    return "Normalize" in type(transform).__name__

"""Batches as a collator makes them: lengths spread as in chat data, each batch padded to its longest row."""

import torch
import torch.nn.functional as F

from benchmarks.zoo import IGNORED_LABEL, Batch


def batches(vocabulary: int, rows: int, longest: int, count: int, has_labels: bool = True) -> list[Batch]:
    """Lengths are filled up to a multiple of 8. The first third of each row is a prompt without labels."""
    numbers, made = torch.Generator("cpu").manual_seed(1), []
    for _ in range(count):
        spread = torch.randn(rows, generator=numbers, device="cpu")
        wanted = (longest * 0.3 * (0.6 * spread).exp()).clamp(12, longest).long().tolist()
        place, lengths = torch.arange(-(-max(wanted) // 8) * 8), torch.tensor(wanted)[:, None]
        tokens, is_text = torch.randint(5, vocabulary, (rows, len(place))), place < lengths
        made.append({"input_ids": tokens * is_text, "attention_mask": is_text.long()})
        if has_labels:
            made[-1]["labels"] = tokens.masked_fill(~is_text | (place < lengths / 3), IGNORED_LABEL)
    return made


def flattened(batch: Batch) -> Batch:
    """The same tokens without padding: one row of documents, filled up to a multiple of 256."""
    is_text = batch["attention_mask"].bool()
    fill = (0, -int(is_text.sum()) % 256)
    return {
        "input_ids": F.pad(batch["input_ids"][is_text], fill)[None],
        "labels": F.pad(batch["labels"][is_text], fill, value=IGNORED_LABEL)[None],
        "position_ids": F.pad((is_text.cumsum(1) - 1)[is_text], fill)[None],
    }

"""The digest as its definition reads, in numpy alone. Both compiled ones are held to it."""

import numpy as np

from hybridkv.connector.layout.digest import RUN_TOKENS, _keys, _state_keys

_POSITIONS_AT_ONCE = 1 << 14


def plain_digest(memory, extent):
    return {
        page: [
            np.stack(
                [of_part(memory.views[it][index].numpy(), extent, page, part) for it in layers]
            )
            for index, part in enumerate(page.parts)
        ]
        for page, layers in memory.map.families.items()
    }


def of_part(view, extent, page, part):
    live = extent.positions(page, part)
    if not live:
        return np.zeros((0, part.units), dtype=np.int64)
    positions = np.arange(live.start, live.stop)
    cells = np.concatenate(
        [
            np.einsum(
                "puw,w->pu", view[extent.locate(page, part, it)], _keys("word", view.shape[-1])
            )
            for it in np.array_split(positions, len(live) // _POSITIONS_AT_ONCE + 1)
        ]
    )
    if extent.groups[page.group].recurrent:
        sets = cells.reshape(part.positions, -1, part.grain)
        return np.einsum("psg,pg->s", sets, _state_keys(part.positions, part.grain))[None]
    keyed = cells * _keys("position", RUN_TOKENS)[positions % RUN_TOKENS, None]
    return np.add.reduceat(keyed, np.unique(positions // RUN_TOKENS, return_index=True)[1])

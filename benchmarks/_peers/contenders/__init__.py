"""Each loader, used as well as we know how.

Peers get their packs made when writing, and find positions by EOS. That is the fastest thing that their users can do:
one read a pack, where GuideLoom reads each document. Peers with no mixing of their own get a source drawn ahead for
each sample.
"""

from _peers.contenders.arrow import HuggingFace, LanceDB
from _peers.contenders.base import Contender
from _peers.contenders.ours import GuideLoom, Unchecked
from _peers.contenders.plain import MemmapLoop, RamGather
from _peers.contenders.records import Grain, Loaderx, Megatron
from _peers.contenders.streaming import LitData, Zephon

CONTENDERS: dict[str, Contender] = {
    "guideloom": GuideLoom(),
    "unchecked": Unchecked(),
    "loaderx": Loaderx(),
    "megatron": Megatron(),
    "memmap": MemmapLoop(),
    "litdata": LitData(),
    "huggingface": HuggingFace(),
    "grain": Grain(),
    "zephon": Zephon(),
    "lancedb": LanceDB(),
    "gather": RamGather(),
}

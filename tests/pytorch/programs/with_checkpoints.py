import sys

import torch.distributed as dist
from common import example

from guideloom import BatchLoader

done = 3 * int(sys.argv[1])
ran = example("ddp.py")
alone = list(BatchLoader(ran["windows"], local_batch_size=12, shuffle=True, world_size=1))
assert ran["loader"].state_dict()["observation_offset"] == 12 * done
assert ran["loader"].stats()["batches"] == 3
expected = alone[done - 1]["input_ids"][dist.get_rank() :: dist.get_world_size()]
assert ran["batch"]["input_ids"].tolist() == expected.tolist()

"""One rank of either side, as torchrun starts it."""

import torch.distributed as dist

from loop import generate, parser, train

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("side", choices=["trainer", "engine"])
    options.add_argument("address", help="host:port, where trainer rank 0 will listen")
    arguments = options.parse_args()
    dist.init_process_group("gloo")
    settings = arguments.model, arguments.address, arguments.steps
    if arguments.side == "trainer":
        train(*settings)
    else:
        for line in generate(*settings):
            print(line, flush=True)
    dist.destroy_process_group()

"""torchrun, whose ranks inherit the libraries: importing them anew takes each rank longer than a test's training."""

import sys
from pathlib import Path

from torch.distributed.run import main

import fla_layers.cli.training.run

if __name__ == "__main__":
    arguments = sys.argv[1:]
    module = arguments.index("-m")
    script = Path(fla_layers.__file__).with_name("__main__.py")
    main([*arguments[:module], "--start-method", "fork", "--run-path", str(script), *arguments[module + 2 :]])

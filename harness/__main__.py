"""`torchrun -m harness [pytest args]` and `python -m harness compare OLD.json NEW.json`."""

import os
import sys


def main() -> None:
    args = sys.argv[1:]
    if args[:1] == ["compare"]:
        from harness.results.command import compare_command

        sys.exit(compare_command(args[1:]))
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        return  # The first worker of each node starts that node's ranks, from one import of torch.
    from harness.workloads.pytest.torchrun import run

    run(args)


if __name__ == "__main__":
    main()

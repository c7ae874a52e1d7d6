"""Run the `allm` command as `python -m allm`."""

from allm.cli import main

raise SystemExit(main())

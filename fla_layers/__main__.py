from fla_layers.cli.main import main

raise SystemExit(main())

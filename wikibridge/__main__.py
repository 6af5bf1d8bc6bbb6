from wikibridge.cli.main import main

raise SystemExit(main())

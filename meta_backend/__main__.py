from meta_backend.cli.main import main

raise SystemExit(main())

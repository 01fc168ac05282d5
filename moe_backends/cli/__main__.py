from moe_backends.cli.app import main

main()

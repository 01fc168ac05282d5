from moe_backends_command import main

main()

from onebit.cli.main import main

main()

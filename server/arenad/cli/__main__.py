from arenad.cli import main

main()

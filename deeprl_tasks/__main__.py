from deeprl_tasks.cli import main

if __name__ == "__main__":
    main()

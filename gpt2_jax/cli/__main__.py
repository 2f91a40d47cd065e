from gpt2_jax.cli import main

main()

"""``AsyncVectorEnv`` and ``SubprocVecEnv`` over a pool, following their namesakes' rules and not the pool's.

``task`` is the half that runs in the workers, and ``pool`` the half in the caller that both classes share.
"""

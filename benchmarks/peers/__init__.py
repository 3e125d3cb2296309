"""The engines that Hotshoe is compared with. All but `install` run in the peers' own venv."""

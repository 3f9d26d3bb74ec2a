"""Hands the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    version=settings["version"],
    author=settings["author"],
    license_expression=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["nlpdl", "nlpdl.*"]),
    install_requires=settings["requirements"].split(),
    extras_require={
        key.removeprefix("extra_"): value.split()
        for key, value in settings.items()
        if key.startswith("extra_")
    },
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["nlpdl=nlpdl._modidx:d"],
    },
)

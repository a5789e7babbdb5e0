# conda env create -f environment.yml && conda activate hyperdn
name: hyperdn
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - pip
  - pip: ["--constraint constraints.txt", "--editable ."]

website:
  sidebar:
    contents:
      - text: Start here
        href: index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Foundations
        contents: "0*.ipynb"
      - section: Text
        contents: text/*.ipynb
      - section: Corpora
        contents: corpus/*.ipynb
      - section: Plans
        contents: plans/*.ipynb
      - section: Dialogs
        contents: dialog/*.ipynb
      - section: Loaders
        contents: loaders/*.ipynb
      - section: Training
        contents: training/*.ipynb
      - section: Commands and names
        contents: "[89]*.ipynb"

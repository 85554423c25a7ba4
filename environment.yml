# In the checkout: conda env create -f environment.yml && conda activate gpu-workbench && workbench lab
name: gpu-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cachetools>=5.3
  - charset-normalizer>=3.4,<4
  - cloudpickle>=3
  - filelock>=4.0,<5
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.4,<5
  - loky>=3.5,<4
  - matplotlib-base>=3.9,<4  # matplotlib itself would bring Qt
  - ml_dtypes>=0.5
  - msgspec>=0.19,<1
  - numba>=0.64,<1
  - numpy>=2.2,<2.6
  - pandas>=2.2,<4
  - safetensors>=0.5,<1
  - scipy>=1.14,<2
  - tqdm>=4.66
  # The optional parts
  - distributed>=2025.1
  - h5py>=3.11,<4
  - huggingface_hub>=0.30,<3
  - jinja2>=3.1.6,<4
  - scikit-learn>=1.5
  - threadpoolctl>=3.1
  - tokenizers>=0.22,<2
  # For `pytest --nbval-lax --nbval-current-env notebooks`
  - hypothesis>=6.100
  - nbval>=0.11
  - pytest>=9
  - pip
  - pip:
      - -e .[operators]
      - neo>=0.14,<1
      - torch>=2.6,<3  # only for notebook 20; with a CUDA 12 driver, torch==2.10.0
      # The GPU, 2 GB. With a CUDA 12 driver, change each cu13 and cuda13x to 12. With no NVIDIA card, these can go.
      # They come from pip because a conda solver may settle on versions that are too old.
      - numba-cuda[cu13]>=0.30.4,<0.31; sys_platform != 'darwin'
      - nvidia-cuda-nvcc>=13,<14; sys_platform != 'darwin'  # not needed with CUDA 12
      - nvidia-cuda-cupti>=13,<14; sys_platform != 'darwin'  # nvidia-cuda-cupti-cu12 with CUDA 12
      - cupy-cuda13x[ctk]>=14.2,<15; sys_platform != 'darwin'

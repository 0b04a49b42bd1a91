# What a plugin has beyond a plain build of the CUDA modules: every architecture, and a package.

if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${JAX_EP_PLUGIN}\\.")
  message(FATAL_ERROR "jax-ep-cuda${JAX_EP_PLUGIN} needs an nvcc of CUDA ${JAX_EP_PLUGIN}, and "
          "${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}; name another in CUDACXX")
endif()

if(default_architectures)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    message(FATAL_ERROR "Blackwell needs nvcc 12.8, and this is ${CMAKE_CUDA_COMPILER_VERSION}; "
            "name fewer architectures, as in CUDAARCHS='80-real;90'")
  endif()
  # Six kinds of machine code from three passes of the front end, which CMake's list cannot say.
  # The kernels use nothing newer than Hopper's instructions.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  string(APPEND CMAKE_CUDA_FLAGS
         " -gencode=arch=compute_80,code=[sm_80,sm_86]"
         " -gencode=arch=compute_89,code=sm_89"
         " -gencode=arch=compute_90,code=[sm_90,sm_100,sm_120,compute_90]")
endif()
add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)

string(APPEND CMAKE_CUDA_FLAGS " -Xfatbin=-compress-all")
if(JAX_EP_PLUGIN GREATER 12)
  # The first drivers for CUDA 12 cannot read this format.
  string(APPEND CMAKE_CUDA_FLAGS " --compress-mode=size")
endif()

file(WRITE "${PROJECT_BINARY_DIR}/__init__.py"
     "\"\"\"jax-ep's GPU kernels for CUDA ${JAX_EP_PLUGIN}. jax_ep loads them.\"\"\"\n")
install(FILES "${PROJECT_BINARY_DIR}/__init__.py" jax_ep/py.typed DESTINATION .)
install(FILES LICENSE DESTINATION "${SKBUILD_METADATA_DIR}/licenses")

# Builds the kernels that cross nodes once for each version of NVSHMEM, as modules such as _jax_ep_nvshmem_3_4_5.
# NVSHMEM's device code is linked into them, and it works only with a host library of its own
# version: 3.4.5 and 3.5.19, for example, lay out IBGDA's queue pairs differently.
#
# NVSHMEM_HOME lists the installs, separated by colons. Without it, this takes NVIDIA's wheel, which
# scripts/build_backend.py has made a requirement of the build.
string(REPLACE ":" ";" roots "$ENV{NVSHMEM_HOME}")
if(NOT roots)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia.nvshmem as n; print(n.__path__[0])"
    OUTPUT_VARIABLE roots OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT roots AND JAX_EP_NVSHMEM STREQUAL "AUTO")
  message(WARNING "NVSHMEM was not found, so the cuda backend is built for one node only")
elseif(NOT roots)
  message(FATAL_ERROR "JAX_EP_NVSHMEM is ON, but NVSHMEM was not found; set NVSHMEM_HOME")
endif()

foreach(root IN LISTS roots)
  file(GLOB headers "${root}/include/*/nvshmem_version.h")
  if(NOT headers OR NOT EXISTS "${root}/lib/libnvshmem_device.a")
    message(FATAL_ERROR "${root} lacks NVSHMEM's include/ or lib/; set NVSHMEM_HOME to its folder")
  endif()
  set(name nvshmem)
  foreach(header IN LISTS headers)
    file(STRINGS "${header}" lines REGEX "define NVSHMEM_VENDOR_(MAJOR|MINOR|PATCH)_VERSION")
    foreach(line IN LISTS lines)
      string(REGEX MATCH "[0-9]+$" number "${line}")
      string(APPEND name _${number})
    endforeach()
  endforeach()

  add_native_module(${name} cuda nvshmem csrc/cuda/checks.cu csrc/cuda/network/*.cu)
  set_target_properties(_jax_ep_${name} PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
  target_compile_definitions(_jax_ep_${name} PRIVATE JAX_EP_HAS_HEAP)
  target_include_directories(_jax_ep_${name} SYSTEM PRIVATE "${root}/include")
  target_link_libraries(_jax_ep_${name} PRIVATE node_kernels "${root}/lib/libnvshmem_device.a"
                        "${root}/lib/libnvshmem_host.so.3")
  # The module holds NVSHMEM's device code, so the licence travels with it.
  file(GLOB licence "${root}/../../nvidia_nvshmem_*.dist-info/licenses/L*")
  if(licence AND SKBUILD_METADATA_DIR)
    install(FILES ${licence} DESTINATION "${SKBUILD_METADATA_DIR}/licenses" RENAME ${name}.txt)
  endif()
endforeach()

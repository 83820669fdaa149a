cmake_minimum_required(VERSION 3.26)
project(cuda_kernels LANGUAGES C CXX)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -B -m codegen.seal
  COMMAND_ERROR_IS_FATAL ANY
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

set(CMAKE_C_FLAGS_RELEASE "-O2 -fno-plt -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# The handwritten runtime is staged beside each major's generated files and compiled as part of
# that package, which is how `from .driver cimport ...` finds that major's declarations.
file(GLOB runtime CONFIGURE_DEPENDS cuda_kernels/runtime/*.pyx cuda_kernels/runtime/*.pxd)
foreach(package cuda_kernels_12 cuda_kernels_13)
  set(stage "${PROJECT_BINARY_DIR}/${package}")
  file(GLOB generated CONFIGURE_DEPENDS ${package}/*.py ${package}/*.pyx ${package}/*.pxd)
  set(staged "")
  foreach(source IN LISTS runtime generated)
    cmake_path(GET source FILENAME name)
    configure_file("${source}" "${stage}/${name}" COPYONLY)
    list(APPEND staged "${stage}/${name}")
  endforeach()

  set(declarations ${staged})
  list(FILTER declarations INCLUDE REGEX "\\.pxd$")
  list(FILTER staged INCLUDE REGEX "\\.pyx$")
  foreach(source IN LISTS staged)
    cmake_path(GET source STEM module)
    add_custom_command(
      OUTPUT "${stage}/${module}.c"
      COMMAND Python::Interpreter -m cython -3 "${source}" -o "${stage}/${module}.c"
              -X binding=False,auto_pickle=False,embedsignature=True,embedsignature.format=clinic
      DEPENDS "${source}" ${declarations}
      VERBATIM)
    set(target ${package}_${module})
    python_add_library(${target} MODULE USE_SABI 3.11 WITH_SOABI "${stage}/${module}.c")
    set_target_properties(${target} PROPERTIES OUTPUT_NAME ${module} LIBRARY_OUTPUT_DIRECTORY "${stage}")
    install(TARGETS ${target} DESTINATION ${package})
    list(APPEND modules ${target})
  endforeach()

  # Only static assertions: the host compiler must agree with the offsets that calls write to.
  add_library(${package}_layouts OBJECT ${package}/layouts.cpp)
  target_include_directories(${package}_layouts PRIVATE . cuda_kernels/include)
endforeach()

if(NOT "$ENV{CUDA_KERNELS_ARCHS}" STREQUAL "")
  set(pack "${PROJECT_BINARY_DIR}/kernels.pack")
  add_custom_target(pack ALL
    COMMAND "${CMAKE_COMMAND}" -E env --modify "PYTHONPATH=path_list_append:${PROJECT_BINARY_DIR}"
            "${Python_EXECUTABLE}" -B -m cuda_kernels.author.precompiling "$ENV{CUDA_KERNELS_ARCHS}" "${pack}"
    DEPENDS ${modules}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    VERBATIM)
  install(FILES "${pack}" DESTINATION cuda_kernels/build)
endif()

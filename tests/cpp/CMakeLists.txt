set(HOCKET_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's folder with src/ and include/, if the system lacks it")
if(HOCKET_GOOGLETEST_SOURCE)
  find_package(Threads REQUIRED)
  add_library(gtest_main STATIC ${HOCKET_GOOGLETEST_SOURCE}/src/gtest-all.cc ${HOCKET_GOOGLETEST_SOURCE}/src/gtest_main.cc)
  target_include_directories(gtest_main SYSTEM PUBLIC ${HOCKET_GOOGLETEST_SOURCE}/include ${HOCKET_GOOGLETEST_SOURCE})
  target_link_libraries(gtest_main PUBLIC Threads::Threads)
  set_target_properties(gtest_main PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # it is not ours to lint
  add_library(GTest::gtest_main ALIAS gtest_main)
else()
  find_package(GTest REQUIRED)
endif()

# The tests spend their time in the libraries, and compile much faster unoptimized.
add_compile_options(-O0)

# tests/cpp/<name>/ tests src/<name>/, and becomes the program test_<name>.
file(GLOB folders LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *)
list(REMOVE_ITEM folders CMakeLists.txt)
foreach(name IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE hocket_${name} GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

# Other builds compile these. Here they only enter the compilation database, from which clang-tidy takes its files.
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp ${PROJECT_SOURCE_DIR}/tests/fuzz/*.cpp)
add_library(only_linted OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(only_linted PRIVATE hocket_options hocket_api)
set_target_properties(only_linted PROPERTIES UNITY_BUILD OFF)

list(JOIN HOCKET_SANITIZERS " " flags)
add_test(NAME package
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DCXX=${CMAKE_CXX_COMPILER} -DGENERATOR=${CMAKE_GENERATOR}
                 -DMAKE=${CMAKE_MAKE_PROGRAM} -DSANITIZERS=${flags} -P ${PROJECT_SOURCE_DIR}/tests/package.cmake)

# These two compile kernels. NVRTC is beside cuda.h, in the wheels as in a toolkit.
set(environment
    LD_LIBRARY_PATH=path_list_append:${HOCKET_CUDA_INCLUDE}/../lib
    LD_LIBRARY_PATH=path_list_append:${HOCKET_CUDA_INCLUDE}/../lib64
    HOCKET_CACHE_DIR=set:${PROJECT_BINARY_DIR}/kernels
    HOCKET_BACKEND=set:interpreter
    HOCKET_TARGET=unset:)
set_tests_properties(api package PROPERTIES ENVIRONMENT_MODIFICATION "${environment}")

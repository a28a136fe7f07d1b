find_package(GTest REQUIRED)

# tests/cpp/<name>/ tests src/<name>/, and becomes the program test_<name>.
file(GLOB folders LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *)
list(REMOVE_ITEM folders CMakeLists.txt)
foreach(name IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE hocket_${name} GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# Families are data, so these give files to the program.
add_test(NAME models COMMAND Python3::Interpreter -m unittest --verbose WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(models PROPERTIES TIMEOUT 600 ENVIRONMENT
  "RESHARD=$<TARGET_FILE:reshard>;PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/tools/reshard;PYTHONDONTWRITEBYTECODE=1")

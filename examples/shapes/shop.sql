CREATE TABLE orders (id INTEGER PRIMARY KEY, city TEXT, total INTEGER);
INSERT INTO orders (city, total) VALUES
  ('Oslo', 77),
  ('Lima', 180), ('Lima', 186),
  ('New York', 163), ('New York', 125), ('New York', 166),
  ('Accra', 6),
  ('Hanoi', 215), ('Hanoi', 112),
  ('São Paulo', 187), ('São Paulo', 103), ('São Paulo', 17),
  ('Turin', 69),
  ('Perth', 92), ('Perth', 44),
  ('Kyoto', 145), ('Kyoto', 95), ('Kyoto', 57),
  ('Quito', 171),
  ('Leeds', 194), ('Leeds', 22),
  ('Cape Town', 87), ('Cape Town', 205), ('Cape Town', 153);
